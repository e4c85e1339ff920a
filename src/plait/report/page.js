"use strict";

const boxes = [...document.querySelectorAll(".totals input")];

for (const box of boxes) {
  box.addEventListener("change", () => {
    for (const part of document.querySelectorAll(`[data-run="${box.value}"]`)) {
      part.classList.toggle("off", !box.checked);
    }
  });
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children); // Strings become text, never markup.
  return made;
}

// The value drawn nearest to a step, as text; nothing if none is within reach.
function reading([steps, values], step, reach) {
  const distances = steps.map((other) => Math.abs(other - step));
  const index = distances.indexOf(Math.min(...distances));
  return distances[index] <= reach ? `${values[index]} at step ${steps[index].toLocaleString("en")}` : "";
}

for (const plot of document.querySelectorAll(".plot")) {
  const lastStep = Number(plot.dataset.lastStep);
  const reach = Math.max(0.5, lastStep / 100);
  const lines = [...plot.querySelectorAll("g")].map((g) => ({ run: g.dataset.run, ...JSON.parse(g.dataset.readings) }));
  const cursor = plot.appendChild(element("div", "cursor off"));

  plot.addEventListener("pointermove", (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const share = Math.min(1, Math.max(0, (event.clientX - left) / width));
    const rows = lines.filter(({ run }) => boxes[run].checked).flatMap(({ run, line, dots }) =>
      [["", line], ["eval ", dots]].flatMap(([label, points]) => {
        const text = reading(points, share * lastStep, reach);
        const name = element("b", `name run${run}`, boxes[run].parentElement.textContent);
        return text ? [element("p", "", name, `  ${label}${text}`)] : [];
      }));
    cursor.className = rows.length ? (share > 0.5 ? "cursor late" : "cursor") : "cursor off";
    cursor.style.left = `${share * 100}%`;
    cursor.replaceChildren(element("div", "", ...rows));
  });
  plot.addEventListener("pointerleave", () => cursor.classList.add("off"));
}
