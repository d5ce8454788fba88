"""Draw the README's figure: python -m examples.pictures docs/breast-cancer.png"""

import sys

from matplotlib import pyplot
from sklearn.datasets import load_breast_cancer

import anypca

cancer = load_breast_cancer(as_frame=True)
scores, model = anypca.reduce(cancer.data, variance=0.99, scale=True)
diagnosis = cancer.target_names[cancer.target]

figure, axes = pyplot.subplots(
    1, 3, figsize=(15, 4.2), width_ratios=(3, 3, 4), layout="constrained"
)
anypca.plot.scree(model, ax=axes[0])
anypca.plot.scores(scores, diagnosis, model, ellipses=True, ax=axes[1])
anypca.plot.biplot(model, scores, diagnosis, ax=axes[2])
figure.savefig(sys.argv[1], dpi=90)
