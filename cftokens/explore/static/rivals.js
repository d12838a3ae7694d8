// The dialog that offers a token's rivals.

import { get } from "./api.js";

const dialog = document.getElementById("rivals");

// Resolves to the edit that the user chose, or to null.
export async function chooseEdit(branch, step) {
  dialog.innerHTML = (await get(`branches/${branch}/steps/${step}`)).html;
  const form = dialog.querySelector("form");
  const own = form.elements.own;
  // Texts come as JSON, because HTML would change their line endings.
  const edit = (text) => ({ at: Number(form.dataset.at), old: JSON.parse(form.dataset.old), new: text });
  own.setSelectionRange(own.value.length, own.value.length);
  dialog.showModal();

  return new Promise((resolve) => {
    form.onsubmit = (event) => resolve(event.submitter.value === "own" ? edit(own.value) : null);
    dialog.onclose = () => resolve(null);
    for (const button of form.querySelectorAll("[data-new]")) {
      button.onclick = () => {
        resolve(edit(JSON.parse(button.dataset.new)));
        dialog.close();
      };
    }
  });
}

dialog.addEventListener("keydown", (event) => {
  const stops = [...dialog.querySelectorAll("[data-new], input")];
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
});
