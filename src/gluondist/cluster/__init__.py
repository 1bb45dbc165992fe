"""Hosts files and platform variables, turned into one description of the cluster.

Standard library only: this package and `launch` are sent to hosts that have no gluondist.
"""
