// Keeps the page up to date, or shows the report that it holds.

const POLL_MS = 500;
const report = JSON.parse($("data").textContent);
const asked = { token: new URLSearchParams(location.search).get("token"), window: 60, job: 0 };
let view = report, paused = false, turn = 0, timer;

function setStatus(text, kind = "") {
  Object.assign($("status"), { textContent: text, className: `pill ${kind}` });
}

function drawTiles() {
  const { totals, counts: [running, finished, failed, cancelled], workers } = view;
  const from = running ? Math.max(view.from, view.to - 3e6) : view.from, span = Math.max(view.to - from, 1);
  const recent = workers.flat().filter(([, end]) => end > from);
  const within = (of) => sum(recent, (bar) => of(bar) * Math.min(1, (bar[1] - from) / Math.max(bar[1] - bar[0], 1)));
  const ended = [[finished, "finished"], [failed, "failed"], [cancelled, "cancelled"]].filter(([number]) => number);
  const tiles = {
    tasks: [count(totals.tasks), `${count((1e6 * within((bar) => bar[5])) / span)} a second`],
    busy: [percent(within((bar) => bar[6][0]), span * workers.length), `${plural(workers.length, "worker")}, over ${time(span)}`],
    memory: [bytes(totals.memory), `of ${bytes(totals.limit)}, at most ${bytes(totals.memory_peak)}`],
    spilled: [bytes(totals.spilled), `at most ${bytes(totals.spilled_peak)}`],
    running: [`${count(running)} running`, ended.map(([number, word]) => `${count(number)} ${word}`).join(", ") || "none ended"],
  };
  for (const [id, [value, note]] of Object.entries(tiles)) {
    $(id).textContent = value;
    $(`${id}-note`).textContent = note;
  }
  if (report) setStatus(`report of ${time(view.to - view.from)}`, failed ? "failed" : "finished");
  else setStatus(running ? "running" : "idle", running ? "running" : "");
  if (running) $("wheel").style.transform = `rotate(${(view.now / 1e5) % 360}deg)`;
}

function draw() {
  if (!view) return;
  const known = view.jobs.filter((job) => job.stages.length), took = (job) => (job.end ?? view.now) - job.start;
  const job = known.find((job) => job.id === asked.job) ?? known.sort((a, b) => took(b) - took(a))[0];
  const oldest = view.jobs.find((own) => own.state === "running" && own.tasks);
  document.title = oldest ? `${percent(oldest.done, oldest.tasks)} · Tidemill` : "Tidemill";
  drawTiles();
  drawStream(view);
  drawMemory(view);
  drawStages(job);
  drawGraph(job);
  drawJobs(view, job, (id) => ask({ job: id }));
}

async function poll() {
  const own = ++turn;
  clearTimeout(timer);
  try {
    const response = await fetch(`?${new URLSearchParams(asked)}`);
    if (!response.ok) return setStatus("this token is no longer good", "failed");
    const latest = await response.json();
    if (own !== turn) return;
    view = latest;
  } catch {
    // What it showed last stays in view.
    return setStatus("the program has ended");
  }
  draw();
  if (!paused && !document.hidden) timer = setTimeout(poll, POLL_MS);
}

function ask(changes) {
  Object.assign(asked, changes);
  for (const button of document.querySelectorAll("[data-window]")) {
    button.setAttribute("aria-pressed", +button.dataset.window === asked.window);
    button.onclick = () => ask({ window: +button.dataset.window });
  }
  $("pause").setAttribute("aria-pressed", paused);
  if (report) draw();
  else poll();
}

$("controls").hidden = Boolean(report);
$("memory-legend").append(swatch("read", "in memory"), swatch("write", "limit"), swatch("spill", "spilled, on its own scale"));
$("pause").onclick = () => {
  paused = !paused;
  ask({});
};
document.onvisibilitychange = () => paused || ask({});
onresize = matchMedia("(prefers-color-scheme: light)").onchange = draw;
ask({});
