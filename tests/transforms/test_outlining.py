"""An outlined function is recorded once for each kind of arguments, and computes the same."""

from support import close, kernels_for, normal, stored

from weftgrad.transforms.outlining import Outliner


def test_it_is_traced_once_for_each_shape_and_still_fuses():
    traced, outlined = [], Outliner()

    def affine(x, parameters, power):
        traced.append(x.shape)
        return (x * parameters["scale"] + parameters["shift"]) ** power

    def network(call, x):
        for seed, power in enumerate((1, 1, 2, 1)):
            scale, shift = (stored(normal(4, seed=2 * seed + i)) for i in range(2))
            x = call(affine, x, {"scale": scale, "shift": shift}, power)
        return x

    x = stored(normal(3, 4))
    wanted = network(lambda function, *arguments: function(*arguments), x).numpy()
    traced.clear()
    got = network(outlined, x)
    assert kernels_for(got) == 1
    close(got, wanted)
    close(network(outlined, x[:1]), wanted[:1])
    assert traced == [(3, 4), (3, 4), (1, 4), (1, 4)]
