// An error stays only while its cause may: until its form is edited, or the server has recovered.

import { onOverview, server } from "../overview.js";

let troubles = 0;

function clear(parent) {
  for (const notice of parent.querySelectorAll(".notice.error")) notice.textContent = "";
}

document.addEventListener("input", ({ target }) => {
  const parent = target.closest(".tiles > form, [role=tabpanel]");
  if (parent) clear(parent);
});

onOverview(() => {
  const before = troubles;
  troubles = server.error ? Infinity : server.models.flatMap((model) => model.awaited).length;
  if (troubles < before) clear(document.getElementById("views"));
});
