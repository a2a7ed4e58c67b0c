// The two charts over time: the task stream, and memory.

const LEFT = 66, RIGHT = 62, AXIS = 20;
/** From the bottom of a bar to its top. */
const KINDS = ["read", "transfer", "compute", "write", "spill"];

function shares([busy, read, write, spill, transfer]) {
  return { read, transfer, write, spill, compute: Math.max(0, busy - read - write - spill - transfer) };
}

/** Clears a canvas, and draws its axis of time. */
function chart(canvas, height, view) {
  const scale = devicePixelRatio, width = canvas.clientWidth;
  const size = [Math.round(width * scale), Math.round(height * scale)];
  if (canvas.width !== size[0] || canvas.height !== size[1]) {
    [canvas.width, canvas.height] = size;
    canvas.style.height = `${height}px`;
  }
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const span = Math.max(view.to - view.from, 1), across = width - LEFT - RIGHT;
  const x = (micros) => LEFT + (across * Math.max(0, micros - view.from)) / span;
  const label = (text, left, top, align, name = "faint") => {
    Object.assign(pen, { fillStyle: colour(name), textAlign: align });
    pen.fillText(text, left, top);
  };
  pen.setTransform(scale, 0, 0, scale, 0, 0);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });

  const least = (span * 110) / across, decade = 10 ** Math.floor(Math.log10(least));
  const steps = least < 10e6 ? [1, 2, 5, 10].map((n) => n * decade)
    : [15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400].map((n) => n * 1e6);
  const step = steps.find((step) => step >= least) ?? Math.ceil(least / 86400e6) * 86400e6;
  for (let at = Math.ceil(view.from / step) * step; at <= view.to; at += step) {
    pen.fillStyle = colour("line");
    pen.fillRect(Math.round(x(at)), 0, 1, height - AXIS + 3);
    label(time(at), x(at), height - 7, "center");
  }
  return { pen, colour, x, label, across };
}

function drawStream(view) {
  const hosts = [...new Set(view.owners.map(([host]) => host).filter(Boolean))];
  const rows = view.owners
    .map(([host, worker], at) => [hosts.indexOf(host) + 1, worker + 1, view.workers[at], host])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1])
    .map(([node, worker, bars, host]) => [node ? `node ${node}.${worker}` : `worker ${worker}`, bars, host]);
  if (view.spills.length) rows.push(["spiller", view.spills]);
  const pitch = Math.max(5, Math.min(58, Math.floor(300 / rows.length)));
  const tall = pitch - (pitch > 20 ? 6 : 1), canvas = $("stream");
  const { pen, colour, x, label, across } = chart(canvas, Math.max(rows.length, 1) * pitch + AXIS, view);
  if (!rows.length) label("No task has run yet.", LEFT + across / 2, pitch / 2, "center");
  const colours = KINDS.map(colour);
  rows.forEach(([name, bars], row) => {
    const top = row * pitch;
    if (row % Math.ceil(13 / pitch) === 0) label(name, LEFT - 8, top + tall / 2, "right");
    pen.fillStyle = colour("track");
    pen.fillRect(LEFT, top, across, tall);
    for (const [start, end, , , , ended, spent] of bars) {
      const left = Math.round(x(start)), width = Math.max(1, Math.round(x(end)) - left);
      const own = shares(spent), whole = Math.max(end - start, spent[0], 1);
      // Each colour is as tall as its share of the time, so a worker that idles leaves a gap above.
      let filled = 0;
      KINDS.forEach((kind, at) => {
        const below = Math.round((tall * filled) / whole);
        filled += own[kind];
        const above = Math.min(tall, Math.round((tall * filled) / whole));
        pen.fillStyle = colours[at];
        if (above > below) pen.fillRect(left, top + tall - above, width - (ended && width > 4 ? 1 : 0), above - below);
      });
    }
  });
  canvas.onmousemove = ({ offsetX, offsetY, clientX, clientY }) => {
    const [, bars, host] = rows[Math.floor(offsetY / pitch)] ?? [];
    const bar = bars?.find(([start, end]) => x(start) - 1 <= offsetX && offsetX <= x(end) + 1);
    $("tip").hidden = !bar;
    if (!bar) return;
    const [, , job, name, task, ended, spent] = bar, own = shares(spent);
    const which = !job ? "" : `job ${job}, ${ended > 1 ? plural(ended, "task") : `task ${task}`}, `;
    const parts = KINDS.filter((kind) => own[kind]).map((kind) => swatch(kind, `${kind} ${time(own[kind])}`));
    $("tip").replaceChildren(element("b", "", view.names[name]), element("div", "faint", which + time(spent[0]) + (host ? ` on ${host}` : "")), element("div", "legend", ...parts));
    Object.assign($("tip").style, { left: `${Math.max(0, Math.min(clientX + 14, innerWidth - 390))}px`, top: `${clientY + 16}px` });
  };
  canvas.onmouseleave = () => ($("tip").hidden = true);

  const all = rows.flatMap(([, bars]) => bars).map((bar) => shares(bar[6]));
  const totals = KINDS.map((kind) => sum(all, (own) => own[kind])), whole = sum(totals, (own) => own);
  const texts = KINDS.map((kind, at) => `${kind} ${percent(totals[at], whole)}`);
  refill($("legend"), texts, () => KINDS.map((kind, at) => swatch(kind, texts[at])));
}

function drawMemory(view) {
  const top = 10, tall = 130, samples = view.memory, limit = view.totals.limit;
  const { pen, colour, x, label, across } = chart($("level"), top + tall + AXIS, view);
  if (!samples.length) return;
  const most = (at) => samples.reduce((most, sample) => Math.max(most, sample[at]), 0);
  const trace = (at, ceiling, name, fills) => {
    const y = (sample) => top + tall - (tall * sample[at]) / ceiling;
    const points = samples.flatMap((sample) => [[x(sample[0]), y(sample)], [x(sample[1]), y(sample)]]);
    points.push([x(view.to), points.at(-1)[1]]);
    pen.beginPath();
    points.forEach((point) => pen.lineTo(...point));
    Object.assign(pen, { strokeStyle: colour(name), fillStyle: colour(name), lineWidth: 2, lineJoin: "round" });
    pen.stroke();
    pen.lineTo(x(view.to), top + tall);
    pen.lineTo(points[0][0], top + tall);
    pen.globalAlpha = fills;
    pen.fill();
    pen.globalAlpha = 1;
  };
  const ceiling = Math.max(limit, most(2)), line = top + tall - (tall * limit) / ceiling;
  trace(2, ceiling, "read", 0.25);
  [0, 0.5, 1].forEach((share) => label(bytes(share * ceiling), LEFT - 8, top + tall * (1 - share), "right"));
  if (most(3)) {
    trace(3, most(3) * 1.25, "spill", 0.08);
    [0.5, 1].forEach((share) => label(bytes(share * most(3)), LEFT + across + 8, top + tall * (1 - share / 1.25), "left", "spill"));
  }
  pen.fillStyle = colour("write");
  for (let left = 0; left < across - 6; left += 11) pen.fillRect(LEFT + left, line, 6, 1.5);
}
