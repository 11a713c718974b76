"""The leaderboards directory: its entries, their verification and their ranking."""
