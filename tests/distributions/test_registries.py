"""The laws in torch's registries of transforms and divergences."""

import pytest
import torch
from support import F64, STUDENT, assert_close, field, spd
from torch.distributions import biject_to, kl_divergence, transform_to

import torch_ellip as te


def laws(dtype, family=STUDENT):
    scatter, location = spd(3, dtype=dtype), torch.randn(3, dtype=dtype)
    return {
        "Wishart": te.EllipticalWishart(6, scatter, family),
        "Elliptical": te.Elliptical(location, scatter, family),
        "compound": te.CompoundGaussian(location, scatter, torch.rand(2) + 1),
    }


@pytest.mark.parametrize("registry", [transform_to, biject_to], ids=["transform_to", "biject_to"])
@pytest.mark.parametrize("name", ["Wishart", "Elliptical", "compound"])
def test_supports_and_parameters_have_transforms(name, registry, dtype):
    law = laws(dtype)[name]
    pairs = [(x, getattr(law, key)) for key, x in law.arg_constraints.items()]
    for constraint, value in [*pairs, (law.support, law.sample((4,)))]:
        transform = registry(constraint)
        free = transform.inv(value)
        assert not free.is_complex() and free.shape == transform.inverse_shape(value.shape)
        assert_close(transform(free), value, 1e-9)
    assert law.log_prob(transform(torch.randn_like(free))).isfinite().all()


def test_the_bijections_jacobian(dtype):
    transform = biject_to(laws(dtype)["Wishart"].support)
    free, above = torch.randn(3 + 3 * field(dtype), dtype=F64), tuple(torch.triu_indices(3, 3, 1))

    def entries(x):
        upper = transform(x)[above]
        return torch.cat(
            [transform(x).diagonal().real, upper.real, upper.imag]
            if dtype.is_complex
            else [transform(x).diagonal(), upper]
        )

    expected = torch.autograd.functional.jacobian(entries, free).slogdet().logabsdet
    assert_close(transform.log_abs_det_jacobian(free, transform(free)), expected, 1e-10)


def test_divergences_from_the_identity_to_twice_it():
    eye, zero = torch.eye(3), torch.zeros(3)
    assert (
        abs(kl_divergence(te.Elliptical(zero, eye), te.Elliptical(zero, 2 * eye)) - 0.2897) < 1e-4
    )
    found = kl_divergence(te.EllipticalWishart(5, eye), te.EllipticalWishart(5, 2 * eye))
    assert abs(found - 1.4486) < 1e-4


@pytest.mark.parametrize("family", [te.Gaussian(), te.StudentT(9), te.Kotz(2, 0.7, 1)], ids=repr)
@pytest.mark.parametrize("name", ["Wishart", "Elliptical"])
def test_divergences_are_mean_log_ratios(name, family, dtype):
    first, second = laws(dtype, family)[name], laws(dtype, te.Gaussian())[name]
    second = te.EllipticalWishart(8.5, second.center) if name == "Wishart" else second
    draws = first.sample((40_000,))
    ratios = first.log_prob(draws) - second.log_prob(draws)
    assert abs(kl_divergence(first, second) - ratios.mean()) < 4 * ratios.std() / 200
    with pytest.raises(NotImplementedError, match="no closed form"):
        kl_divergence(second, laws(dtype)[name])
