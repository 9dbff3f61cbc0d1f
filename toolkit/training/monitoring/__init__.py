"""Measuring a run while it trains, and telling the user when something is amiss."""
