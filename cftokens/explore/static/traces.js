// The dialog that opens a stored trace, a row of a run, or a call of an episode.

import * as api from "./api.js";
import { $, element, reporting } from "./dom.js";

const dialog = $("#traces");
const search = $("#traces input");

async function open(name) {
  dialog.close();
  location.hash = await api.open(name);
}

function entry({ name, model, prompt, text }) {
  const button = element(
    "button",
    { type: "button", onclick: reporting(() => open(name)) },
    element("span", { dir: "auto" }, prompt),
    element("span", { className: "note", dir: "auto" }, text),
    element("span", { className: "note" }, element("bdi", {}, name), ` · ${model}`),
  );
  return element("li", {}, button);
}

async function list() {
  const words = search.value;
  const { traces, more } = await api.get(`traces?${new URLSearchParams({ search: words })}`);
  if (words !== search.value) return; // the user has typed on
  $("#traces ul").replaceChildren(...traces.map(entry));
  $("#traces p").textContent = "";
  if (more) $("#traces p").textContent = "There are more. Search to find them.";
  if (!traces.length) $("#traces p").textContent = "There is no such trace.";
}

export async function browse() {
  await list();
  dialog.showModal();
}

search.addEventListener("input", reporting(list));
search.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
$("#browse").addEventListener("click", reporting(browse));
