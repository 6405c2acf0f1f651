import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture
def predictions():
    """120 simulated patients, 30 of them positive, laid out as predictions.csv."""
    labels = (np.arange(120) % 4 == 0).astype(int)
    scores = expit(np.random.default_rng(0).normal(size=120) + 2 * labels - 1.5).round(4)
    patients = [f"{number:03}" for number in range(120)]
    return pd.DataFrame({"patient": patients, "status": "ok", "msi_score": scores, "msi_label": labels})
