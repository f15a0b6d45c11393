from tests.plan.mix.conftest import corpus, weighted

__all__ = ["corpus", "weighted"]
