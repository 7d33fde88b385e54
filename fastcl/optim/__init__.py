"""The optimizer wrapper that ``fastcl.SI`` and ``fastcl.EWC`` share."""
