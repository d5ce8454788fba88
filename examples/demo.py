"""Reduce two real data sets. Run it from the repository's root: python -m examples.demo"""

import time

from sklearn.datasets import load_breast_cancer

import anypca
from benchmarks.datasets import make_patches


def print_reduction(title, X, **options):
    anypca.reduce(X, **options)  # the first call also loads LAPACK
    start_time = time.perf_counter()
    scores, model = anypca.reduce(X, **options)
    milliseconds = 1e3 * (time.perf_counter() - start_time)
    print(
        f"{title:<29} {X.shape} -> {scores.shape}: "
        f"{model.retained_variance:.1%} of the variance kept, in {milliseconds:,.1f} ms"
    )


if __name__ == "__main__":
    tumors = load_breast_cancer().data
    print_reduction("Breast cancer, scaled, to 2D", tumors, n_components=2, scale=True)
    print_reduction("Breast cancer, scaled, to 99%", tumors, variance=0.99, scale=True)
    print_reduction(
        "18 x 18 photo patches, to 99%", make_patches(50_000, 18 * 18 * 3), variance=0.99
    )
