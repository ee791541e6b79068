"""From what `load` is given to a program: by opening it from a folder, or else by calling on the compile half."""
