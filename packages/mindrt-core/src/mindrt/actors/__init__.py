"""A compiled graph as actors that pass messages. Actors never change once linked: a run's state is in its context."""
