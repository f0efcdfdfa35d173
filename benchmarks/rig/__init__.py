"""What the measures share: stores, worker processes, the ledger and the report."""
