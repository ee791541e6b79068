"""From a front end's graph to linked actors. `pipeline` gives the order of the steps."""
