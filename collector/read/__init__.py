"""From rows of episodes to arrays: plan, fetch and decode, and what is kept in memory."""
