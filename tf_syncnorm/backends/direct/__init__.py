"""The direct exchange: replicas on one machine add their messages with no collective library."""
