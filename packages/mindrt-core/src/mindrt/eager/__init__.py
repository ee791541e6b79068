"""Only what stored pickles name. Eager mode itself is in `frontends/python/`."""
