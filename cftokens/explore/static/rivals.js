// The dialog that offers a token's rivals.

import { get } from "./api.js";

const dialog = document.getElementById("rivals");
const typed = new Map(); // by token, so that closing the dialog loses nothing

// Resolves to the edit that the user chose, or to null.
export async function chooseEdit(branch, step) {
  const [place, address] = [`branches/${branch}/steps/${step}`, location.hash];
  const { html } = await get(place);
  if (address !== location.hash || dialog.open) return null;
  dialog.innerHTML = html;
  const form = dialog.querySelector("form");
  const own = form.elements.own;
  // Texts come as JSON, because HTML would change their line endings.
  const edit = (text) => ({ at: Number(form.dataset.at), old: JSON.parse(form.dataset.old), new: text });
  const ownText = () => (form.elements.space.checked && !own.value.startsWith(" ") ? " " : "") + own.value;
  own.value = typed.get(place) ?? "";
  own.oninput = () => typed.set(place, own.value);
  dialog.showModal();

  return new Promise((resolve) => {
    form.onsubmit = (event) => resolve(event.submitter.value === "own" ? edit(ownText()) : null);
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
  const stops = [...dialog.querySelectorAll("[data-new], [name=own]")];
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
});
