// The dialog that opens a stored trace, or a row of a run.

import * as api from "./api.js";
import { $, element, reporting } from "./dom.js";

const dialog = $("#traces");
const search = $("#traces input");

async function open(name) {
  dialog.close();
  location.hash = await api.open(name);
}

async function list() {
  const words = search.value;
  const { traces, more } = await api.get(`traces?${new URLSearchParams({ search: words })}`);
  if (words !== search.value) return; // the user has typed on
  const items = traces.map(({ name, model, prompt, text }) => {
    const lines = [element("span", {}, prompt), ...[text, `${name} · ${model}`].map((line) => element("span", { className: "note" }, line))];
    return element("li", {}, element("button", { type: "button", onclick: reporting(() => open(name)) }, ...lines));
  });
  $("#traces ul").replaceChildren(...items);
  $("#traces p").textContent = more ? "There are more. Search to find them." : items.length ? "" : "There is no such trace.";
}

search.addEventListener("input", reporting(list));
search.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
$("#browse").addEventListener("click", reporting(() => list().then(() => dialog.showModal())));
