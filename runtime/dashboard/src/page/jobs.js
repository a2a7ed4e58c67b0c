// The lists of jobs, errors and stages, and the graph of those.

function track(done, restored, tasks) {
  const parts = [["restored", restored], ["", done - restored]].map(([kind, part]) => {
    const bar = element("i", kind);
    bar.style.width = `${(100 * part) / (tasks || 1)}%`;
    return bar;
  });
  return element("div", "track", ...parts);
}

const nothing = (text) => [element("div", "faint", text)];

function drawStages(job) {
  const stages = job?.stages ?? [];
  $("focus").textContent = job ? `job ${job.id}` : "";
  const row = ({ name, tasks, done, restored }) => {
    const note = `${count(done)} of ${count(tasks)}${restored ? `, ${count(restored)} from the checkpoint` : ""}`;
    const title = Object.assign(element("span", "name", name), { title: name });
    return element("div", "stage", title, element("small", "", note), track(done, restored, tasks));
  };
  refill($("stages"), stages, () => (stages.length ? stages.map(row) : nothing("No job has started yet.")));
}

/** Lays stages out from top to bottom, each one row below the last of those that it reads. */
function drawGraph(job) {
  const stages = job?.stages ?? [], graph = $("graph"), room = graph.parentNode.clientWidth - 16;
  refill(graph, [stages, job?.state, room], () => {
    const depths = [], rows = [];
    stages.forEach(({ reads }) => depths.push(Math.max(-1, ...reads.map((read) => depths[read])) + 1));
    depths.forEach((depth, at) => (rows[depth] ??= []).push(at));
    const widest = Math.max(1, ...rows.map((row) => row.length));
    const pitch = Math.max(130, Math.min(300, (room - 60) / widest)), wide = pitch - 14, tall = 28, step = 50;
    const width = pitch * widest + 60;
    const places = depths.map((depth, at) => [width / 2 + pitch * (rows[depth].indexOf(at) - (rows[depth].length - 1) / 2), 1 + depth * step]);
    graph.setAttribute("width", width);
    graph.setAttribute("height", Math.max(0, rows.length * step - 20));
    const flows = ({ done, tasks }) => (job.state === "running" && done > 0 && done < tasks ? "flows" : "");
    const arrows = stages.flatMap((stage, at) => stage.reads.map((read) => {
      const [[x0, y0], [x1, y1]] = [places[read], places[at]], side = wide / 2;
      // One that skips a row goes round the boxes between.
      const d = depths[at] - depths[read] > 1
        ? `M${x0 + side} ${y0 + tall / 2}C${width} ${y0 + tall / 2} ${width} ${y1 + tall / 2} ${x1 + side} ${y1 + tall / 2}m5 -4l-5 4l5 4`
        : `M${x0} ${y0 + tall}C${x0} ${y1 - 4} ${x1} ${y0 + tall} ${x1} ${y1}m-4 -5l4 5l4 -5`;
      return figure("path", { d, class: flows(stage) });
    }));
    const boxes = stages.map((stage, at) => {
      const [x, y] = places[at], box = { x: x - wide / 2, y, height: tall, rx: 7 }, letters = Math.floor((wide - 14) / 6.8);
      const name = stage.name.length > letters ? `${stage.name.slice(0, letters - 1)}…` : stage.name;
      return figure("g", {}, figure("title", {}, stage.name),
        figure("rect", { ...box, width: wide, class: `box ${flows(stage)}` }),
        figure("rect", { ...box, width: (wide * stage.done) / stage.tasks, class: "level" }),
        figure("text", { x, y: y + 18 }, name));
    });
    return [...arrows, ...boxes];
  });
}

function drawJobs(view, focused, choose) {
  const took = (job) => time((job.end ?? view.now) - job.start);
  const group = (job) => (job.group === null ? "" : `${job.group}: `);
  const row = (job) => {
    const made = element("button", "job", element("small", "", `#${job.id}`), element("span", `pill ${job.state}`, job.state),
      element("span", "name", element("span", "faint", group(job)), job.name), track(job.done, 0, job.tasks), element("small", "", took(job)));
    made.setAttribute("aria-pressed", job === focused);
    // A row may be drawn anew between the press and the release.
    made.onpointerdown = made.onclick = () => choose(job.id);
    return made;
  };
  const shown = view.jobs.map((job) => [job.id, job.state, job.done, took(job), job === focused]);
  refill($("jobs"), shown, () => (view.jobs.length ? view.jobs.map(row) : nothing("None yet.")));

  const failed = view.jobs.filter((job) => job.error !== null);
  const error = (job) => element("div", "error", element("small", "", `${group(job)}job ${job.id}, at ${time(job.end)}`), element("pre", "", job.error));
  refill($("errors"), failed.map((job) => job.id), () => (failed.length ? failed.map(error) : nothing("None.")));
}
