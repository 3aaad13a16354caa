"""TCUDB's queries."""
