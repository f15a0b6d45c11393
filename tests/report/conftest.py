from tests.plan.conftest import corpus, weighted

__all__ = ["corpus", "weighted"]
