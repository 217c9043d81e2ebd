"""Peak resident memory, each case in a process of its own (Linux), and the cost of importing."""

import subprocess
import sys

SET_UP = """
import gc, resource, time, keras, numpy as np
gc.collect()  # Else the collection that importing Keras has made due may be charged to us.
start = time.perf_counter()
import kerasreg
imported = time.perf_counter() - start
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

def network(layer, width=2048):
    model = keras.Sequential([keras.Input((width,)), layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model

def step(layer, batch):
    model = network(layer)
    for _ in range(3):
        model.train_on_batch(np.ones((batch, 2048), "float32"), np.ones((batch, 1), "float32"))
    return f"{peak()} MB"

def sample(count):
    x = np.ones((512, 2048), "float32")
    kerasreg.predict_mc(network(keras.layers.Dropout(0.5)), x, count, verbose=0)
    return f"{peak()} MB"

def search():
    x, peaks = np.random.default_rng(0).normal(size=(64, 512)), []
    def build():
        peaks.append(peak())
        return network(keras.layers.Dense(2048, "relu"), 512)
    kerasreg.tune(build, x, x[:, 0], validation_data=(x, x[:, 0]), epochs=2, trials=41, verbose=0)
    return ", ".join(f"{megabytes} MB" for megabytes in peaks[12::10])
"""
CASES = {
    "`import kerasreg` after Keras": "f'{imported:.3f} s'",
    **{
        f"{name}, 16 MB kernel, batch {batch}": f"step({layer}, {batch})"
        for batch in (32, 1024)
        for name, layer in {
            "Dense": "keras.layers.Dense(2048)",
            "DropConnect 0.5": "kerasreg.layers.DropConnectDense(2048, 0.5)",
            "DropConnect 0.3": "kerasreg.layers.DropConnectDense(2048, 0.3)",
        }.items()
    },
    **{f"`predict_mc`, {count} samples": f"sample({count})" for count in (50, 500)},
    "`tune`, after 10, 20, 30 and 40 trials": "search()",
}

if __name__ == "__main__":
    for label, case in CASES.items():
        command = [sys.executable, "-c", f"{SET_UP}\nprint({case})"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        print(f"| {label} | {output.strip()} |", flush=True)
