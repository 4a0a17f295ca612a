"""Starts a Ray cluster of two nodes on loopback, prints its address, and stops it when stdin closes."""

import sys

from rlserve.ray_cluster import staying_local

with staying_local():
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
try:
    cluster.add_node(num_cpus=1)
    print("ADDRESS", cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
