"""All that an optimizer keeps: weights, groups, state and progress, and how they may change."""
