"""The running service: the supervisor, its workers, and how it is observed."""
