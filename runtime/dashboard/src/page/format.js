// Numbers as people read them, and elements that hold only text.

const $ = (id) => document.getElementById(id);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const count = (number) => Math.round(number).toLocaleString("en-US");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const plural = (number, word) => `${count(number)} ${word}${number === 1 ? "" : "s"}`;

function bytes(size) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log2(size) / 10)));
  const scaled = size / 1024 ** power;
  return `${+scaled.toFixed(scaled < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** A length of time, from microseconds. */
function time(micros) {
  if (micros < 1e3) return `${Math.round(micros)} µs`;
  if (micros < 1e6) return `${+(micros / 1e3).toPrecision(3)} ms`;
  if (micros < 60e6) return `${+(micros / 1e6).toFixed(2)} s`;
  const seconds = Math.round(micros / 1e6);
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const at = units.findIndex(([size]) => seconds >= size);
  const [[large, name], [small, next]] = units.slice(at);
  const rest = Math.floor((seconds % large) / small);
  return `${Math.floor(seconds / large)} ${name}${rest ? ` ${rest} ${next}` : ""}`;
}

/** Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function figure(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function swatch(name, text) {
  const patch = element("i", "");
  patch.style.background = `var(--${name})`;
  return element("span", "", patch, text);
}

/** Fills an element anew, unless what it shows is as it was. */
function refill(target, shown, children) {
  const key = JSON.stringify(shown);
  if (target.shown !== key) target.replaceChildren(...children());
  target.shown = key;
}
