"""A loaded policy, its back ends, and the runner that guards its steps."""
