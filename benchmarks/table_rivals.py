"""What people use on tables today. Each function trains, and returns a way to predict."""

import copy
import tempfile
from collections.abc import Callable

import keras
import numpy as np
from common import relus
from sklearn import ensemble
from table_protocol import EPOCHS, PATIENCE, TRIALS, Task, keras_stopper

Predictor = Callable[[np.ndarray], np.ndarray]


def plain(task: Task) -> Predictor:
    return task.fit(task.network(), keras_stopper()).predict_on_batch


def boosting(task: Task) -> Predictor:
    """scikit-learn's, untuned, and stopped early on the same validation rows."""
    options = {"max_iter": 1000, "early_stopping": True, "random_state": task.seed}
    validation = {"X_val": task.val[0], "y_val": task.val[1]}
    if task.classes is None:
        regressor = ensemble.HistGradientBoostingRegressor(**options)
        return regressor.fit(*task.train, **validation).predict
    classifier = ensemble.HistGradientBoostingClassifier(**options)
    return classifier.fit(*task.train, **validation).predict_proba


def catboost(task: Task) -> Predictor:
    """Untuned: its 1,000 trees, cut back to the number that is best on the validation rows."""
    import catboost

    kind = catboost.CatBoostClassifier if task.classes else catboost.CatBoostRegressor
    model = kind(random_seed=task.seed, verbose=0, allow_writing_files=False)
    model.fit(*task.train, eval_set=task.val)
    return model.predict_proba if task.classes else model.predict


def tabm(task: Task) -> Predictor:
    """The `tabm` package with its own optimizer settings, at our network's size and 16 members."""
    import tabm
    import torch

    model = tabm.TabM.make(
        n_num_features=task.train[0].shape[1],
        d_out=task.classes or 1,
        n_blocks=2,
        d_block=128,
        k=16,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=3e-4)
    x, y = map(torch.as_tensor, task.train)

    def predict(rows: np.ndarray) -> np.ndarray:
        model.eval()
        with torch.no_grad():
            outputs = model(torch.as_tensor(rows))
        return (outputs.softmax(-1) if task.classes else outputs).mean(1).numpy()

    validation = Task(task.train, task.val, task.val, task.classes, task.seed)
    best_loss, best_epoch, best_state = np.inf, 0, None
    for epoch in range(EPOCHS):
        model.train()
        for batch in torch.randperm(len(x)).split(task.batch_size):
            outputs, targets = model(x[batch]).flatten(0, 1), y[batch].repeat_interleave(model.k)
            if task.classes:
                loss = torch.nn.functional.cross_entropy(outputs, targets.long())
            else:
                loss = torch.nn.functional.mse_loss(outputs[:, 0], targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        val_loss = validation.test_loss(predict(task.val[0]))
        if val_loss < best_loss:
            best_loss, best_epoch, best_state = val_loss, epoch, copy.deepcopy(model.state_dict())
        if epoch - best_epoch >= PATIENCE:
            break
    model.load_state_dict(best_state)
    return predict


def keras_tuner(task: Task, trials: int = TRIALS) -> Predictor:
    """A random search over dropout and L2, judged by the validation loss without the penalty."""
    import keras_tuner

    def build(hp: keras_tuner.HyperParameters) -> keras.Model:
        rate = hp.Float("dropout", 0.0, 0.7, step=0.1)
        penalty = keras.regularizers.L2(hp.Float("l2", 1e-6, 1e-1, sampling="log"))
        dense = relus(128, 128, kernel_regularizer=penalty)
        model = task.network([p for layer in dense for p in (layer, keras.layers.Dropout(rate))])
        metric = keras.metrics.get(model.loss)
        metric.name = "fit"
        model.compile("adam", model.loss, metrics=[metric])
        return model

    with tempfile.TemporaryDirectory() as folder:
        objective = keras_tuner.Objective("val_fit", "min")
        tuner = keras_tuner.RandomSearch(build, objective, trials, task.seed, directory=folder)
        tuner.search(*task.train, **task.fit_arguments, callbacks=[keras_stopper("val_fit")])
        return tuner.get_best_models()[0].predict_on_batch
