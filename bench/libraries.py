"""Popular libraries, each used, restored after a crash and after an undo, and used again."""

from .client import binary, connect, stdio
from .environments import environment
from .measure import table

# A second thread of the cell's own answers on loopback, and keeps connections alive.
WEB = """
import http.server, threading
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        self.send_response(200); self.send_header("Content-Length", "2"); self.end_headers()
        self.wfile.write(b"ok")
    def log_message(self, *arguments): pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}"
"""
DATA = "import numpy as np; x = np.random.default_rng(0).random((20_000, 40)); y = x[:, 0] > 0.5\n"

# The package, the state to build, and a use of it that is large enough to need threads.
CASES = {
    "numpy": (DATA, "round(float((x.T @ x).trace()))"),
    "pandas": (
        DATA + "import pandas as pd; pd.DataFrame(x).rename(columns=str).to_parquet('t')",
        "pd.read_parquet('t').groupby(y).size().tolist()",
    ),
    "polars": (
        "import polars as pl; t = pl.select(n=pl.int_range(3_000_000))",
        "t.lazy().group_by(pl.col('n') % 99).len().collect(engine='streaming')['len'].sum()",
    ),
    "pyarrow": (
        "import pyarrow as pa, pyarrow.parquet as pq; t = pa.table({'k': [1, 2] * 10**6})",
        "pq.write_table(t, 't'); pq.read_table('t').group_by('k').aggregate([('k', 'sum')]).num_rows",
    ),
    "duckdb": (
        "import duckdb; db = duckdb.connect('t.db')\n"
        "db.execute('set enable_progress_bar = false; create table t as from range(4000000); checkpoint')",
        "db.sql('select count(distinct range) from t').fetchall()",
    ),
    "scipy": (
        DATA + "from scipy import fft, linalg",
        "round(linalg.svdvals(x)[0]), round(abs(fft.fft2(x, workers=2)).max())",
    ),
    "scikit-learn": (
        DATA + "from sklearn.ensemble import HistGradientBoostingClassifier as Trees",
        "Trees(max_iter=5, random_state=0).fit(x, y).score(x, y)",
    ),
    "joblib": (
        DATA + "from joblib import Parallel, delayed",
        "round(sum(Parallel(2)(delayed(np.sum)(x) for _ in range(4))))",
    ),
    "matplotlib": (
        "import io; from matplotlib.figure import Figure; f = Figure(); f.subplots().plot([1, 3])",
        "out = io.BytesIO(); f.savefig(out); len(out.getvalue())",
    ),
    "pillow": (
        "from PIL import Image; Image.linear_gradient('L').save('t.png'); i = Image.open('t.png')",
        "i.resize((3000, 3000)).getpixel((9, 2000))",
    ),
    "opencv-python-headless": (
        DATA + "import cv2; cv2.setNumThreads(4)",
        "round(float(cv2.resize(cv2.GaussianBlur(x, (9, 9), 0), (3000, 3000)).sum()))",
    ),
    "torch": (
        "import torch; torch.manual_seed(0); net = torch.nn.Linear(900, 900); x = torch.rand(900, 900)\n"
        "loader = torch.utils.data.DataLoader(x, 300, num_workers=1)",
        "net.zero_grad(); [net(rows).sum().backward() for rows in loader]; int(net.bias.grad.sum())",
    ),
    "numba": (
        "import numba\n@numba.njit(parallel=True)\ndef total(n):\n    s = 0\n"
        "    for i in numba.prange(n): s += i % 7\n    return s",
        "total(10**7)",
    ),
    "xgboost-cpu": (
        DATA + "import xgboost",
        "xgboost.XGBClassifier(n_estimators=5, n_jobs=2).fit(x, y).score(x, y)",
    ),
    "requests": (WEB + "import requests; web = requests.Session()", "web.get(url).text"),
    "httpx": (
        WEB + "import httpx; web, other = httpx.Client(), httpx.AsyncClient()",
        "web.get(url).text, (await other.get(url)).text",
    ),
    "aiohttp": (
        WEB + "import aiohttp; web = aiohttp.ClientSession()",
        "await (await web.get(url)).text()",
    ),
    "fsspec": (WEB + "import fsspec; files = fsspec.filesystem('http')", "files.cat(url)"),
    "sqlalchemy": (
        "from sqlalchemy import create_engine; engine = create_engine('sqlite:///t.db')\n"
        "with engine.begin() as c: c.exec_driver_sql('create table t (n unique)')",
        "with engine.begin() as c: c.exec_driver_sql('replace into t values (1)')\n"
        "with engine.begin() as c: print(c.exec_driver_sql('select * from t').all())",
    ),
}


def main() -> None:
    python = environment("libraries", "ipython", "matplotlib-inline", "pip", *CASES) / "python"
    rows = ([name, *check(python, name, *case)] for name, case in CASES.items())
    table("Libraries", ["Library", "Version", "Used again", "Reported as not restored"], rows)


def check(python: object, name: str, build: str, use: str) -> list[str]:
    with connect(stdio([binary("release"), "mcp", "--python", python])) as agent:
        version = agent.run(f"from importlib.metadata import version; print(version('{name}'))")
        agent.run(build)
        expected, losses = agent.run(use), set()
        for _ in range(3):
            for restore in (lambda: agent.crash(use), lambda: agent.ok("undo").text):
                losses.add(restore().partition("Not restored: ")[2].rstrip("."))
                reply = agent.call("execute_ipython_cell", code=use, timeout=60)
                if reply.text != expected:
                    return [version, f"**no**: {reply.text[-300:]!r}", max(losses, key=len)]
        return [version, "yes", max(losses, key=len)]
