"""From moments to leading eigenpairs: the operator, the solvers, and the choice among them."""
