"""How plugins reach core: the hook specifications, what they register, and discovery."""
