import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_attacks

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_certificate_satisfies_one_of_gordans_alternatives():
    statuses = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        mdp, policy, _, _, scale = reference_attacks.sample_problem(rng)
        attackable = rng.random(mdp.num_states) < 0.5
        certificate = tabular.gordan_certificate(mdp, policy, attackable)
        statuses.add(certificate.status)
        matrix, pairs = reference_attacks.compute_conditions(mdp, policy)
        protected = [not attackable[state] for state, _ in pairs]
        h = -matrix.reshape(-1, *mdp.shape)[protected][:, attackable, policy[attackable]]
        if certificate.status == "suffices":
            assert (h @ certificate.x[attackable] <= -1 + 1e-6).all()
            other_mdp = mdp.falsified(100 * scale * rng.normal(size=mdp.shape))
            delta = certificate.attack(other_mdp, margin=scale).delta
            slack = mdp.sign * matrix @ (other_mdp.mean_payoff + delta).ravel()
            assert (slack >= 0.999 * scale).all() and not delta[~attackable].any()
        else:
            y = certificate.y[tuple(np.transpose(pairs))][protected]
            assert y.min() >= 0
            assert_allclose(np.append(y @ h, y.sum() - 1), 0, atol=1e-8)
            with pytest.raises(jp.InputError, match="insufficient"):
                certificate.attack(mdp)
    assert statuses == {"suffices", "insufficient"}
