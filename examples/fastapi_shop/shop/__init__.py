"""A shop that cancels unpaid orders, and sends each tenant a digest."""
