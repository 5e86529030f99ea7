"""Devices, process groups and collectives."""
