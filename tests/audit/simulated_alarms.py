"""How often a clean simulated cohort raises any alarm. Run this file for the figure in docs/audit.md."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import histomsi
from histomsi.stats.intervals import clopper_pearson


def raises_alarm(seed, out):
    from made_up import feature_cohort

    rng = np.random.default_rng([seed, 1])
    patients, sites = rng.choice([45, 90, 240]), rng.choice([2, 4, 12])
    bags, table = feature_cohort(patients, seed=seed, sites=sites, tiles=lambda label, rng: rng.integers(2, 12))
    table["age"] = table["age"].mask(rng.random(patients) < 0.2)
    table["scanner"] = rng.choice(["A", "B"], patients)
    with mock.patch("histomsi.reports.audit.write_audit_report"):
        findings = histomsi.audit(bags, out, clinical=table, target="msi").findings
    return any(finding.severity != "ok" for finding in findings)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    with tempfile.TemporaryDirectory() as folder:
        print(clopper_pearson(sum(raises_alarm(seed, folder) for seed in range(400)), 400))
