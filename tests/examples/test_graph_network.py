import numpy as np


def test_it_learns_distances_that_carry_over_to_larger_graphs(final):
    assert final("accuracy", "--steps", 50, "--lr", 0.02) >= 85


def test_the_answers_agree_with_powers_of_the_adjacency_matrix(example):
    graph = example.random_graph(np.random.default_rng(1), 60, 60)
    adjacency = np.zeros((60, 60))
    adjacency[graph.receivers, graph.senders] = 1
    unreached = [np.linalg.matrix_power(adjacency, hops) @ graph.marks == 0 for hops in range(example.FAR)]
    assert graph.hops.tolist() == sum(unreached).tolist()
    assert set(graph.hops) == set(range(example.FAR + 1))
