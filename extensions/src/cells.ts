/** The `%%distributed` line: the command that adds or removes it, and the mark on cells that have it. */

import { Text } from '@codemirror/state';
import { Decoration, EditorView } from '@codemirror/view';
import { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, IToolbarWidgetRegistry } from '@jupyterlab/apputils';
import { ICellModel } from '@jupyterlab/cells';
import { EditorExtensionRegistry, IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { INotebookTracker } from '@jupyterlab/notebook';
import { CommandToolbarButton } from '@jupyterlab/ui-components';

import { ranksIcon } from './icon';
import { focusActiveCell, isPython } from './notebook';

const COMMAND = 'ezpz-nb:toggle-distributed';
// Comments and blank lines may stand above the magic, as in notebook/frontend/routing.py.
const HEADING = /^(?:[ \t]*(?:#.*)?\r?\n)*/;
const DISTRIBUTED = /^[ \t]*%%distributed(?:[ \t].*)?(?:\r?\n|$)/;
const LOCAL = /^[ \t]*%%local(?:[ \t].*)?(?:\r?\n|$)/;

/** A line that was removed comes back with its flags. */
const removedLines = new WeakMap<ICellModel, string>();

function findMagic(magic: RegExp, source: string): { from: number; to: number } | null {
  const from = HEADING.exec(source)![0].length;
  const line = magic.exec(source.slice(from));
  return line && { from, to: from + line[0].length };
}

function isDistributed(cell: ICellModel): boolean {
  return findMagic(DISTRIBUTED, cell.sharedModel.getSource()) !== null;
}

function isEditableCode(cell: ICellModel): boolean {
  return cell.type === 'code' && cell.getMetadata('editable') !== false;
}

function setDistributed(cell: ICellModel, wanted: boolean): void {
  const source = cell.sharedModel.getSource();
  const magic = findMagic(DISTRIBUTED, source);
  if (magic && !wanted) {
    removedLines.set(cell, source.slice(magic.from, magic.to).trim());
    const hasComment = source.slice(0, magic.from).trim() !== '';
    cell.sharedModel.updateSource(hasComment ? magic.from : 0, magic.to, '');
  } else if (!magic && wanted) {
    const line = removedLines.get(cell) ?? '%%distributed';
    const { from, to } = findMagic(LOCAL, source) ?? { from: 0, to: 0 };
    cell.sharedModel.updateSource(from, to, `${line}\n`);
  }
}

function magicLine(text: Text): { from: number; to: number } | null {
  for (let number = 1; number <= text.lines; number++) {
    const line = text.line(number);
    if (!/^[ \t]*(#|$)/.test(line.text)) {
      return DISTRIBUTED.test(line.text) ? line : null;
    }
  }
  return null;
}

// The cell stays in the notebook's own language, Python. Only the magic's line is styled apart.
const marks = [
  EditorView.editorAttributes.compute(['doc'], ({ doc }) => ({
    class: magicLine(doc) ? 'ezpz-distributed' : ''
  })),
  EditorView.decorations.compute(['doc'], ({ doc }) => {
    const line = magicLine(doc);
    return Decoration.set(line ? [Decoration.line({ class: 'ezpz-magic' }).range(line.from)] : []);
  })
];

export const cellsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'ezpz-nb:cells',
  description: 'Toggles and marks the %%distributed line of a cell.',
  autoStart: true,
  requires: [INotebookTracker, IEditorExtensionRegistry, IToolbarWidgetRegistry],
  optional: [ICommandPalette],
  activate(
    app,
    notebooks: INotebookTracker,
    editors: IEditorExtensionRegistry,
    toolbars: IToolbarWidgetRegistry,
    palette: ICommandPalette | null
  ) {
    editors.addExtension({
      name: 'ezpz-nb:marks',
      factory: ({ model }) =>
        (model as ICellModel).type === 'code' ? EditorExtensionRegistry.createImmutableExtension(marks) : null
    });

    const activeCode = () => {
      const [notebook, cell] = [notebooks.currentWidget, notebooks.activeCell?.model];
      return notebook && cell && !cell.isDisposed && cell.type === 'code' && isPython(notebook) ? cell : null;
    };
    const isToggled = () => {
      const cell = activeCode();
      return cell !== null && isDistributed(cell);
    };
    app.commands.addCommand(COMMAND, {
      label: ({ toolbar }) => (toolbar ? '' : 'Run Cell on the Ranks (%%distributed)'),
      caption: () => (isToggled() ? 'Remove %%distributed from this cell' : 'Add %%distributed to this cell'),
      icon: ({ toolbar }) => (toolbar ? ranksIcon : undefined),
      isVisible: () => activeCode() !== null,
      isEnabled: () => {
        const cell = activeCode();
        return cell !== null && isEditableCode(cell) && !notebooks.currentWidget?.model?.readOnly;
      },
      isToggled,
      execute: () => {
        const [notebook, wanted] = [notebooks.currentWidget, !isToggled()];
        if (notebook && app.commands.isEnabled(COMMAND)) {
          const chosen = notebook.content.widgets.filter(cell => notebook.content.isSelectedOrActive(cell));
          chosen
            .filter(cell => isEditableCode(cell.model))
            .forEach(cell => setDistributed(cell.model, wanted));
          focusActiveCell(notebook);
        }
      }
    });
    palette?.addItem({ command: COMMAND, category: 'Ranks' });
    // JupyterLab's own kind of button would take the focus, and Shift+Enter would then press it again.
    const button = { commands: app.commands, id: COMMAND, args: { toolbar: true }, noFocusOnClick: true };
    toolbars.addFactory('Cell', 'ezpz-nb-distributed', () => new CommandToolbarButton(button));

    let shown = '';
    const refresh = () => {
      const state = String([app.commands.isVisible(COMMAND), app.commands.isEnabled(COMMAND), isToggled()]);
      if (state !== shown) {
        shown = state;
        app.commands.notifyCommandChanged(COMMAND);
      }
    };
    notebooks.activeCellChanged.connect(refresh);
    notebooks.widgetAdded.connect((_, notebook) => {
      notebook.model?.contentChanged.connect(refresh);
      notebook.sessionContext.kernelChanged.connect(refresh);
    });
  }
};
