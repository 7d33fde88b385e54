"""Operations: their checks, their plain-torch references and the choice of kernel."""
