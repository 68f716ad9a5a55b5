"""What a rank may count on, whether its node is detected, captured or described."""
