"""Active-active replication for stock Redis and Valkey."""
