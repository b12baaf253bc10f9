"""A request in a Grid: which node it goes to, its way there from the node that it entered, and its work there."""
