"""From an optimizer's declaration and template to the passes that run it."""
