"""Looking after a database. Every operation here is safe to kill, to repeat, and to run beside others."""
