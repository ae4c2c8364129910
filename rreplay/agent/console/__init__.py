"""What an operator sees and asks: status, metrics, logs and commands."""
