"""The Python front end: the functions of `mindrt.ops`, which run at once or are traced by `jit`."""
