// JupyterLab updates a cell's output only on the page that ran the cell. On any other, such as the same one
// after a reload, this puts each new picture into the notebook, so that the latest one is saved.

function putPicture(notebook, state, data, mayAdd) {
  const output = { output_type: "display_data", data, metadata: {} };
  const idAt = (outputs, index) => /^<ezpz-dashboard data-id="(\w+)"/.exec(outputs.get(index).data["text/html"] ?? "")?.[1];
  const places = (outputs) => Array.from({ length: outputs?.length ?? 0 }, (_, index) => index);
  const cells = Array.from(notebook.cells);
  let found = false;
  for (const { outputs } of cells) {
    for (const index of places(outputs).filter((index) => idAt(outputs, index) === state.id)) {
      found = true;
      // An equal picture would only mark the notebook as changed.
      if (outputs.get(index).data["text/html"] !== data["text/html"]) outputs.set(index, output);
    }
  }
  // The notebook was last saved before the chart came.
  const cell = !found && mayAdd && cells.find((each) => each.id === state.cell);
  if (!cell?.outputs) return;
  const isOld = cell.executionCount === null ? places(cell.outputs).some((index) => idAt(cell.outputs, index)) : cell.executionCount !== state.number;
  if (isOld) cell.clearExecution(); // as running the cell did
  if (!cell.outputs.length) cell.trusted = true;
  cell.outputs.add(output);
}

// `states` gives this kernel's dashboards. Returns what ends it.
function keepPicturesSaved(model, states) {
  const { kernel, context } = model.widget_manager ?? {};
  const foreign = () => (kernel && context?.model?.cells ? states().filter((state) => state.page !== kernel.clientId) : []);
  const running = new Set(foreign().flatMap((state) => (state.running ? [state.id] : []))); // as the page came
  const shown = new Set(); // once shown, a picture that is gone was cleared by the user
  const put = (id, data) => {
    const state = foreign().find((each) => each.id === id);
    if (!state) return;
    putPicture(context.model, state, data, (state.running || running.has(id)) && !shown.has(id));
    shown.add(id);
  };
  const listen = (_, { header, content }) => {
    if (/^(update_)?display_data$/.test(header.msg_type)) put(content.transient?.display_id, content.data);
  };
  kernel?.iopubMessage?.connect(listen);
  model.on("msg:custom", ({ pictures }) => Object.entries(pictures).forEach(([id, data]) => put(id, data)));
  model.send({ pictures: foreign().map((state) => state.id) }); // which also tells the kernel that charts are live
  return () => kernel?.iopubMessage?.disconnect(listen);
}
