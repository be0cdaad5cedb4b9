"""Agents and the frameworks that run them."""
