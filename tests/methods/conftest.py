import pytest


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing is most of a small run's time, and other tests look at the reports."""
    monkeypatch.setattr("histomsi.workflows.fitting.write_training_report", lambda *args: None)
    monkeypatch.setattr("histomsi.workflows.predict.write_prediction_report", lambda *args: None)
