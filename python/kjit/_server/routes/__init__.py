"""Each route's body, and its form of an answer."""
