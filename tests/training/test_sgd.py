from benchmarks.training import sgd


def test_a_higher_rate_makes_up_for_the_smaller_gradients(run):
    runs = run(sgd, "--seeds", 0, "--rate", 1, 100, "--epochs", 1)["runs"]
    accuracy = {(each["rate"], each["loss"]): each["test_accuracy"] for each in runs}
    assert accuracy[1, "rjm"] < 5 and accuracy[1, "ce"] > 80 and accuracy[100, "rjm"] > 80
